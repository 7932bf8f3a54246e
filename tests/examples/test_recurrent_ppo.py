import pytest
import torch

from recurrent_ppo import Options, main


@pytest.mark.slow
def test_it_beats_chance_only_with_memory():
    threads = torch.get_num_threads()
    try:
        assert main(Options(total_steps=25_000)) > 0.6
        assert main(Options(total_steps=12_000, memory=False)) == pytest.approx(0.25, abs=0.05)
    finally:
        torch.set_num_threads(threads)


def test_bad_flags_are_named():
    with pytest.raises(SystemExit, match="--total-steps must be at least 1"):
        main(Options(total_steps=0))
