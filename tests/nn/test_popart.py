import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import vecprep
from vecprep.nn import PopArt


@pytest.mark.parametrize("outputs", [1, 3])
def test_outputs_stay_put_while_the_scale_moves_a_thousandfold(path, outputs):
    torch.manual_seed(0)
    head, x = PopArt(4, outputs, decay=0.1).to(path.device), torch.randn(9, 4, device=path.device)
    before, rng, deviations = head.denormalize(head(x)).detach(), np.random.default_rng(0), []
    for scale in np.geomspace(1, 1100, 8):
        head.update(path.put(rng.normal(scale, scale, (40, 50, outputs))))
        deviations.append(head.stats.std)
        # Float32 weights resolve about 1e-7 of the mean that the bias now has to cancel.
        torch.testing.assert_close(head.denormalize(head(x)), before, rtol=0, atol=1e-6 * scale)
    assert (deviations[-1] / deviations[0] > 1000).all()


def test_the_head_is_rescaled_by_the_formula():
    head = PopArt(1)
    torch.nn.init.constant_(head.weight, 6.0), torch.nn.init.constant_(head.bias, 1.0)
    head.update(torch.tensor([2.0, 8.0, 99.0]), torch.tensor([True, True, False]))
    assert_allclose([head.weight.item(), head.bias.item()], [6 / 3, (1 + 0 - 5) / 3])
    assert head.normalize(torch.tensor([11.0])).tolist() == [2]
    assert head.normalize(np.array([[11.0], [5.0]])).tolist() == [[2], [0]]


def test_learns_targets_far_from_its_start():
    torch.manual_seed(0)
    head, x = PopArt(1), torch.randn(64, 1)
    optimizer, targets = torch.optim.SGD(head.parameters(), 0.05), 5000 + 1000 * x
    for _ in range(200):
        head.update(targets)
        optimizer.zero_grad()
        (head(x) - head.normalize(targets)).square().mean().backward()
        optimizer.step()
    assert_allclose(head.denormalize(head(x)).detach(), targets, atol=5)


def test_weights_and_statistics_load_together(tmp_path):
    trained, by_torch, by_file, x = PopArt(2), PopArt(2), PopArt(2), torch.ones(1, 2)
    trained.update([10.0, 50.0])
    by_torch.load_state_dict(trained.state_dict())
    vecprep.save(trained, tmp_path / "file")
    vecprep.load(by_file, tmp_path / "file")
    for head in (by_torch, by_file):
        assert torch.equal(head.denormalize(head(x)), trained.denormalize(trained(x)))
        assert head.stats.mean == 30


def test_nothing_is_read_back_and_bad_targets_change_nothing():
    meta = PopArt(2, 3).to("meta")
    meta.update(torch.empty(5, 3, device="meta"))
    assert meta.denormalize(meta(torch.empty(5, 2, device="meta"))).is_meta
    head = PopArt(2, 3)
    weight = head.weight.clone()
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        head.update(torch.ones(5, 2))
    assert torch.equal(head.weight, weight)


@pytest.mark.filterwarnings("error")
def test_outputs_stay_put_when_a_warning_is_an_error():
    head, x = PopArt(2), torch.ones(1, 2)
    before = head.denormalize(head(x))
    with pytest.raises(RuntimeWarning, match="NaN"):
        head.update(torch.tensor([100.0, 300.0, torch.nan]))
    torch.testing.assert_close(head.denormalize(head(x)), before, rtol=0, atol=1e-4)


def test_a_mask_for_each_agent(path):
    head, x = PopArt(2, 3, decay=None).to(path.device), torch.ones(1, 2, device=path.device)
    before, weight = head.denormalize(head(x)), head.weight.clone()
    targets = np.array([[[1.0, 10, np.nan]], [[5, 999, np.nan]], [[3, 30, np.nan]]])
    head.update(path.put(targets), path.put(targets < 999))
    assert (head.stats.mean.tolist(), head.stats.skipped) == ([3, 20, 0], 0)
    assert torch.equal(head.weight[2], weight[2])
    torch.testing.assert_close(head.denormalize(head(x)), before, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_an_update_compiles_to_one_graph():
    eager, targets = PopArt(2), torch.tensor([10.0, 50.0, 30.0])
    traced = copy.deepcopy(eager)
    torch.compiler.reset()
    compiled = torch.compile(traced.update, fullgraph=True, backend="aot_eager")
    for scale in (1, 100):
        eager.update(scale * targets), compiled(scale * targets)
    torch.testing.assert_close(traced.state_dict(), eager.state_dict())
