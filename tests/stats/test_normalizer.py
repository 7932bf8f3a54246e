import collections
import io
import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from vecprep import Normalizer
from vecprep._core.normalizer import NormalizerCore

DENOMINATORS = {
    "var": lambda var, eps: np.sqrt(var + eps),
    "std": lambda var, eps: np.sqrt(var) + eps,
    "floor": lambda var, eps: np.sqrt(np.maximum(var, eps)),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(3, 2, shape).astype(np.float32)


@given(
    layout=st.sampled_from(
        [((), None), ((3,), None), ((37,), None), ((3, 5, 7), None), ((3, 5, 7), 1),
         ((3, 5, 7), -3), ((5, 7, 3), -1), ((2, 3, 4, 9), 2), ((2, 2), -1), ((2, 3), 1)]
    ),
    length=st.sampled_from([1, 2, 5, 64, 290]),
    dtype=st.sampled_from(["float32", "float64", "uint8"]),
    mode=st.sampled_from(list(DENOMINATORS)),
    epsilon=st.sampled_from([1e-8, 0.5]),
    clip=st.sampled_from([None, 1.5]),
    center=st.booleans(),
    update_first=st.booleans(),
)  # fmt: skip
def test_matches_the_definition(
    path, layout, length, dtype, mode, epsilon, clip, center, update_first
):
    shape, channel_axis = layout
    batches = np.random.default_rng(length).uniform(0, 256, (3, length, *shape)).astype(dtype)
    normalizer = Normalizer(
        clip=clip, epsilon=epsilon, epsilon_mode=mode, center=center,
        channel_axis=channel_axis, update_first=update_first,
    )  # fmt: skip
    axes = {0} if channel_axis is None else set(range(len(shape) + 1))
    axes = tuple(axes - ({channel_axis % (len(shape) + 1)} if channel_axis else set()))
    for index, batch in enumerate(batches):
        given_batch = path.put(batch)
        result = path.get(normalizer(given_batch))
        seen = batches[: index + update_first].reshape(-1, *shape).astype(np.float64)
        mean = seen.mean(axes, keepdims=True) if len(seen) else 0.0
        var = seen.var(axes, keepdims=True) if len(seen) else 1.0
        expected = (batch - np.float64(center) * mean) / DENOMINATORS[mode](var, epsilon)
        assert result.dtype == np.float32
        assert_allclose(result, np.clip(expected, -(clip or np.inf), clip), rtol=2e-6, atol=2e-6)
        assert_array_equal(path.get(given_batch), batch)
    assert normalizer.stats.count == 3 * length


def test_a_first_batch_of_one_sample_is_finite(path):
    assert_array_equal(path.get(Normalizer()(path.put([[5.0, -1e9]]))), [[0, 0]])


def test_float32_keeps_its_digits_far_from_zero(path):
    data = np.random.default_rng(0).normal(1e6, 1, (100, 4)).astype(np.float32)
    exact = data.astype(np.float64)
    expected = (exact - exact.mean(0)) / exact.std(0)
    assert_allclose(path.get(Normalizer()(path.put(data))), expected, atol=1e-6)


@pytest.mark.parametrize("center", [True, False])
def test_the_inverse_never_clips(path, center):
    normalizer = Normalizer(clip=1.0, center=center)
    normalizer.update(path.put([[0.0], [4.0]]))
    assert_allclose(path.get(normalizer.denormalize(path.put([[50.0]]))), [[100 + 2 * center]])


def test_mask_picks_what_is_learned_and_all_is_normalised(path):
    result = Normalizer()(path.put([0.0, 2.0, 6.0]), mask=path.put([True, True, False]))
    assert_allclose(path.get(result), [-1, 1, 5])


@pytest.mark.parametrize("decay", [None, 0.5])
def test_partial_freeze(path, decay):
    normalizer, free = Normalizer(4, decay=decay), Normalizer(4, decay=decay)
    for seed in range(4):
        if seed == 1:
            normalizer.freeze(features=slice(0, 2))
        for each in (normalizer, free):
            each(path.put(normal(6, 4, seed=seed)))
    first = normal(6, 4, seed=0).astype(np.float64)
    stats = normalizer.stats
    assert_allclose([stats.mean[:2], stats.var[:2]], [first.mean(0)[:2], first.var(0)[:2]])
    assert stats.feature_counts[:2].tolist() == [6, 6]
    for name in ("mean", "var", "feature_counts"):
        assert_array_equal(getattr(stats, name)[2:], getattr(free.stats, name)[2:])
    normalizer.unfreeze()
    normalizer(path.put(normal(6, 4)))
    assert stats.feature_counts[0] == 6 + 6 * (decay or 1)


def test_freeze_by_key_index_and_mask():
    normalizer = Normalizer({"a": 3, "b": {"c": 2, "d": 2}})
    normalizer.freeze({"a": 0, "b": {"c": torch.tensor([False, True])}})
    normalizer.freeze({"a": [2], "b/d": None})
    normalizer({"a": normal(5, 3), "b": {"c": normal(5, 2), "d": normal(5, 2)}})
    stats = normalizer.stats
    counts = [s.feature_counts.tolist() for s in (stats["a"], stats["b"]["c"], stats["b"]["d"])]
    assert counts == [[0, 5, 0], [5, 0], [0, 0]]


def test_full_freeze(path):
    normalizer = Normalizer()
    normalizer(path.put([0.0, 2.0]))
    normalizer.freeze()
    normalizer.update(path.put([50.0]))
    assert_allclose(path.get(normalizer(path.put([4.0]))), [3])
    assert normalizer.frozen
    assert normalizer.stats.count == 2


def test_nesting_and_keys(path):
    point = collections.namedtuple("point", "x y")
    batch = path.put({"a": {"b": [0.0, 2.0], "c": [7, 8]}, "t": point([1.0, 5.0], [2.0, 3.0])})
    batch["text"] = ["left", "right"]
    normalizer = Normalizer(keys=["a/b", "t/0"])
    result = normalizer(batch)
    assert_allclose([path.get(result["a"]["b"]), path.get(result["t"].x)], [[-1, 1]] * 2)
    assert result["a"]["c"] is batch["a"]["c"]
    assert result["t"].y is batch["t"].y
    assert result["text"] is batch["text"]
    assert (normalizer.stats["a"]["b"].mean, normalizer.stats["t"][0].mean) == (1, 3)
    assert (list(normalizer.stats["a"]), normalizer.stats["t"][1]) == (["b"], None)


def test_a_tensordict_stays_one():
    from tensordict import TensorDict

    batch = TensorDict({"a": torch.tensor([0.0, 2.0]), "b": {"c": torch.ones(2)}}, [2])
    result = Normalizer(keys="a")(batch)
    assert (type(result), result.batch_size) == (TensorDict, batch.batch_size)
    assert (result["a"].tolist(), batch["a"].tolist()) == ([-1, 1], [0, 2])


def test_channel_axis_leaves_the_vectors_of_a_nest_alone():
    normalizer = Normalizer(channel_axis=-3)
    normalizer({"image": normal(2, 3, 4, 4), "vector": normal(2, 5)})
    assert (normalizer.stats["image"].shape, normalizer.stats["vector"].shape) == ((3,), (5,))
    assert normalizer.stats["image"].feature_counts.tolist() == [32] * 3


def test_any_number_of_sample_axes_once_the_shape_is_known(path):
    data, normalizer = normal(4, 5, 3), Normalizer(3)
    result = path.get(normalizer(path.put(data)))
    assert_allclose(result, (data - data.mean((0, 1))) / data.std((0, 1)), atol=1e-5)
    assert_array_equal(path.get(normalizer.normalize(path.put(data[0, 0]))), result[0, 0])


@pytest.mark.parametrize(
    "awkward",
    [
        lambda x: x[::-1, ::-1],
        np.asfortranarray,
        lambda x: np.broadcast_to(x[:1], x.shape),
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(np.longdouble),
        lambda x: (x * 1e6).astype(np.int64)[:, ::2],
        lambda x: (x > 3)[::2],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        lambda x: torch.from_numpy(x).T,
        lambda x: torch.from_numpy(x).bfloat16(),
    ],
)
def test_awkward_arrays(awkward):
    batch = awkward(normal(12, 20))
    exact = batch.double().numpy() if torch.is_tensor(batch) else batch.astype(np.float64)
    expected = (exact - exact.mean(0)) / np.sqrt(exact.var(0) + 1e-8)
    assert_allclose(Normalizer()(batch), expected, atol=1e-6)


@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-12), (torch.float16, 2e-3)])
def test_output_dtype(path, dtype, atol):
    data = normal(9, 3).astype(np.float64)
    result = path.get(Normalizer(dtype=dtype, epsilon=1e-30)(path.put(data, np.float32)))
    assert result.dtype.name in str(dtype)
    assert_allclose(result, (data - data.mean(0)) / data.std(0), atol=atol)


def test_out_and_fresh_results(path):
    normalizer, batch = Normalizer(), path.put(normal(6, 4))
    first = normalizer(batch)
    kept = path.get(first).copy()
    for out in (path.put(np.zeros((6, 4), "f4")), path.put(np.zeros((4, 6), "f4")).T):
        assert normalizer.normalize(batch, out=out) is out
        assert_array_equal(path.get(out), kept)
    normalizer(path.put(normal(6, 4, seed=1)))
    assert_array_equal(path.get(first), kept)


def test_an_empty_batch_is_a_no_op(path):
    normalizer = Normalizer()
    assert path.get(normalizer(path.put(np.zeros((0, 3))))).shape == (0, 3)
    assert normalizer.stats is None
    normalizer(path.put(normal(4, 2)))
    before = normalizer.state_dict()
    assert path.get(normalizer(path.put(np.zeros((0, 2))))).dtype == np.float32
    assert normalizer.state_dict() == before


def test_nan_stays_inf_is_clipped_and_the_warning_comes_once(path):
    normalizer = Normalizer()
    batch = path.put({"arm": [[0.0, np.nan], [2.0, np.inf], [1.0, -np.inf]]})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            result = path.get(normalizer(batch))["arm"]
            assert normalizer.stats["arm"].mean.tolist() == [1, 0]
    assert_array_equal(result[:, 1], [np.nan, 10, -10])
    assert ["key 'arm' in feature 1" in str(warning.message) for warning in caught] == [True]


def test_raise_comes_before_any_change(path):
    normalizer = Normalizer({"a": 1, "b": 2}, on_nonfinite="raise")
    batch = path.put({"a": [[1.0], [2.0]], "b": [[0.0, 1.0], [1.0, np.inf]]}, np.float32)
    before = normalizer.state_dict()
    with pytest.raises(ValueError, match="key 'b' holds NaN or inf in feature 1"):
        normalizer(batch)
    assert normalizer.state_dict() == before
    normalizer(batch, mask=path.put([True, False]))
    normalizer.freeze({"b": 1})
    normalizer(batch)
    assert normalizer.stats["a"].count == 3


@pytest.mark.filterwarnings("error")
def test_ignore_is_silent_and_a_load_does_not_repeat_the_warning(path):
    normalizer, loaded = Normalizer(on_nonfinite="ignore"), Normalizer()
    normalizer(path.put([1.0, np.nan]))
    loaded.load_state_dict(normalizer.state_dict())
    assert loaded.stats.skipped == 1


GOOD = {"a": normal(4, 2), "b": normal(4, 3)}
TENSORS = {key: torch.from_numpy(value) for key, value in GOOD.items()}
SHARED = normal(4, 3)
READ_ONLY = np.broadcast_to(np.float32(0), (4, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda n: n(GOOD | {"b": normal(4, 2)}), ValueError, r"key 'b'.*\(3,\).*\(4, 2\)"),
        (lambda n: n(GOOD | {"b": normal(5, 3)}), ValueError, r"key 'b' has sample axes \(5,\)"),
        (lambda n: n(GOOD | {"b": np.full((4, 3), "x")}), TypeError, "key 'b'.*real numbers"),
        (lambda n: n({"a": GOOD["a"]}), ValueError, r"\['a', 'b'\], got .*\['a'\]"),
        (lambda n: n(GOOD | {"c": GOOD["a"]}), ValueError, "'c'"),
        (lambda n: n(GOOD["a"]), ValueError, "got a plain array"),
        (lambda n: n(GOOD, mask=[True] * 3), ValueError, r"mask must have shape \(4,\)"),
        (lambda n: n(GOOD, out={"a": normal(4, 2)}), ValueError, "entry 'b'"),
        (lambda n: n(GOOD, out=GOOD), ValueError, "overlaps"),
        (lambda n: n(GOOD, out={"a": normal(4, 2), "b": np.ones((4, 3))}), ValueError, "float64"),
        (lambda n: n(GOOD, out={"a": normal(4, 2), "b": READ_ONLY}), ValueError, "read-only"),
        (lambda n: n(GOOD, out={"a": torch.ones(4, 2), "b": 0}), TypeError, "must be an array"),
        (lambda n: n.freeze({"a": 0, "b": 7}), ValueError, r"key 'b'.*shape \(3,\)"),
        (lambda n: n.freeze({"b": np.array([0, 0, 1])}), ValueError, "must be boolean"),
        (lambda n: n(GOOD, mask=torch.tensor([0, 2, 1, 3])), ValueError, "not indices"),
        (
            lambda n: n(TENSORS, out=dict.fromkeys("ab", torch.ones(2).expand(4, 2))),
            ValueError,
            "broadcast",
        ),
        (lambda n: n(GOOD, out={"a": SHARED[:, :2], "b": SHARED}), ValueError, "the out for 'a'"),
        (lambda n: n.freeze({"z": 0}), ValueError, "'z'"),
        (lambda n: n.freeze(0), ValueError, "dict by key"),
        (lambda n: n.load_state_dict(Normalizer(2).state_dict()), ValueError, "shape"),
        (lambda n: n.load_state_dict(Normalizer(clip=5).state_dict()), ValueError, "clip=5.0"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    normalizer = Normalizer()
    normalizer(GOOD)
    before = normalizer.state_dict()
    with pytest.raises(error, match=message):
        call(normalizer)
    assert normalizer.state_dict() == before


def test_a_refused_first_batch_fixes_no_shape():
    normalizer = Normalizer()
    with pytest.raises(ValueError, match="mask"):
        normalizer(normal(4, 2), mask=[True])
    assert normalizer(normal(4, 3)).shape == (4, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"clip": 0}, {"clip": "10"}, {"epsilon": 0}, {"epsilon": np.nan}, {"epsilon_mode": "max"},
        {"center": None}, {"channel_axis": 0}, {"channel_axis": 3, "shape": (4, 4)}, {"decay": 2},
        {"keys": []}, {"keys": [1.5]}, {"on_nonfinite": "skip"}, {"dtype": np.int32},
        {"dtype": "real"}, {"shape": (2, 1.5)},
    ],
    ids=str,
)  # fmt: skip
def test_bad_arguments(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        Normalizer(**options)


def test_a_resumed_run_gives_the_same_numbers(path):
    def batch(seed):
        return path.put({"a": (normal(5, 2, seed=seed), normal(5, 3, 4, seed=seed)), 7: [0] * 5})

    options = {"keys": "a", "decay": 0.9, "channel_axis": -1}
    running, resumed, file = Normalizer(**options), Normalizer(**options), io.BytesIO()
    running(batch(0))
    running.freeze({"a/0": 1})
    torch.save(running.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    np.testing.assert_equal(path.get(resumed(batch(1))), path.get(running(batch(1))))
    assert resumed.state_dict() == running.state_dict()


def test_loading_never_unfreezes():
    trained, serving = Normalizer(), Normalizer()
    trained([0.0, 2.0])
    serving.freeze()
    serving.load_state_dict(trained.state_dict())
    assert serving([5.0]).tolist() == [4]


@pytest.mark.parametrize(
    ("shape", "channel_axis"), [((4096, 235), None), ((96, 64, 64, 3), -1), ((10**6,), None)]
)
def test_results_do_not_depend_on_the_thread_count(set_threads, shape, channel_axis, monkeypatch):
    monkeypatch.setattr("vecprep._ops.threads.MIN_BYTES_PER_THREAD", 1)
    batch, results = normal(*shape), []
    for threads in (1, 2, 3):
        set_threads(threads)
        normalizer = Normalizer(channel_axis=channel_axis)
        results.append((normalizer(batch).tobytes(), normalizer.state_dict()))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("view", "dtype"),
    [
        (lambda x: x, None),
        (lambda x: x, np.float16),
        (lambda x: x.transpose(0, 3, 1, 2), None),
        (lambda x: x.astype(np.float64)[:, 1:], None),
    ],
)
def test_a_call_allocates_its_output_and_little_more(view, dtype):
    frames = view(np.random.default_rng(0).integers(0, 256, (1024, 32, 32, 3), np.uint8))
    normalizer, mask = Normalizer(dtype=dtype), np.arange(1024) % 3 > 0
    normalizer(frames, mask)
    tracemalloc.start()
    result = normalizer(frames, mask)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.nbytes + 256 * frames[0].size
    taken = frames[mask]
    assert_allclose(normalizer.stats.var, taken.var(0), rtol=1e-12)
    assert_allclose(result, (frames - taken.mean(0)) / taken.std(0), atol=2e-3 if dtype else 1e-6)


def test_a_normaliser_learns_after_unpickling_from_read_only_memory():
    buffers = []
    data = pickle.dumps(Normalizer(()), protocol=5, buffer_callback=buffers.append)
    normalizer = pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])
    assert normalizer([0.0, 2.0]).tolist() == [-1, 1]


def test_report_finds_what_differs(path):
    data = normal(1000, 4).astype(np.float64)
    data[:, 0], data[:3, 2] = 0.1, np.nan
    normalizer = Normalizer(on_nonfinite="ignore")
    normalizer(path.put({"arm": data}))
    before = normalizer.state_dict()
    plain = normalizer.report()["arm"]
    assert (plain.constant, plain.nonfinite, plain.clipped) == ([0], {2: 3}, None)
    moved = data[3:].copy()
    moved[:, 1] += 100
    moved[0, 3] = np.nan
    report = normalizer.report(path.put({"arm": moved}))
    health = report["arm"]
    assert (health.clipped, health.batch_nonfinite) == (0.25, {3: 1})
    assert_allclose(health.drift, [0, 100 / data[:, 1].std(), 0, 0], atol=0.02)
    assert_allclose(health.std_ratio, 1, atol=0.01)
    assert "arm: 1000 samples; constant: 0; had NaN or inf: 2" in str(report)
    assert "25.0% clipped" in str(report)
    assert normalizer.state_dict() == before


def test_keys_and_named_tuples_survive_a_load():
    point = collections.namedtuple("point", "x y")
    trained, loaded = Normalizer(), Normalizer()
    trained({np.int64(7): normal(3, 2), (1, 2): point(normal(3), normal(3)), None: normal(3)})
    loaded.load_state_dict(trained.state_dict())
    assert list(loaded.stats) == [7, (1, 2), None]
    assert loaded.stats[1, 2].y.count == 3


@given(width=st.integers(1, 50), seed=st.integers(0, 99))
def test_each_feature_of_a_small_step_learns_and_fades_once(width, seed):
    rng, normalizer = np.random.default_rng(seed), Normalizer(decay=0.5, on_nonfinite="ignore")
    data = rng.normal(3, 2, (3, 5, width))
    data[2, 0, rng.random(width) < 0.3] = np.nan
    for batch in data:
        result = normalizer(batch)
    rows = np.ma.masked_invalid(data.reshape(15, width))
    weights = np.repeat([0.25, 0.5, 1.0], 5)[:, None] * ~rows.mask
    mean = np.ma.average(rows, 0, weights).filled()
    var = np.ma.average((rows - mean) ** 2, 0, weights).filled()
    stats = normalizer.stats
    assert_allclose([stats.feature_counts, stats.mean, stats.var], [weights.sum(0), mean, var])
    assert stats.skipped == rows.mask.sum()
    assert_allclose(result, (data[2] - mean) / np.sqrt(var), atol=1e-5)


def test_unpickled_batches_are_not_checked_again(monkeypatch):
    """Each has a dtype object of its own, as do the batches that come from other processes."""
    normalizer, sent = Normalizer(3), pickle.dumps((normal(4, 3), np.ones(4, bool)))
    for count in (1, 2):
        normalizer(*pickle.loads(sent)[:count])
    monkeypatch.delattr(NormalizerCore, "check")
    for count in (1, 2):
        normalizer(*pickle.loads(sent)[:count])
    assert normalizer.stats.count == 16


def test_a_dict_is_no_mask_even_after_masked_arrays():
    normalizer, values = Normalizer({"a": 3, "b": 3}), normal(4, 3)[:]
    normalizer({key: np.ma.array(values, mask=values > 3) for key in "ab"})
    with pytest.raises(TypeError, match="mask must hold real numbers"):
        normalizer(dict.fromkeys("ab", values), dict.fromkeys("ab", values <= 3))


def test_select_shares_some_entries():
    image, joints, mask = normal(9, 2, 4, 4), normal(9, 3, seed=1), np.ones((9, 2))
    batch = {"robot": {"image": image, "action_mask": mask}, "pair": (joints, 2 * joints)}
    whole = Normalizer(channel_axis=1, clip=1.5)
    whole.update(batch)
    bare, group, listed = (whole.select(keys) for keys in ("pair/1", "robot", ["pair/0", "robot"]))
    whole.update({**batch, "pair": (joints + 1, joints)})  # after the selection
    expected = whole.normalize(batch)
    for each in bare, pickle.loads(pickle.dumps(bare)):
        assert_array_equal(each.normalize(2 * joints), expected["pair"][1])
    assert_array_equal(whole.select("robot/image").normalize(image), expected["robot"]["image"])
    np.testing.assert_equal(group.normalize(batch["robot"]), expected["robot"])
    given = {"robot": batch["robot"], "pair": (joints,)}
    np.testing.assert_equal(listed.normalize(given), {**expected, "pair": expected["pair"][:1]})
    bare(joints)
    whole.freeze()
    whole.select("pair").select(1)(joints)
    assert [stats.count for stats in whole.stats["pair"]] == [18, 27]


def test_select_lists_the_keys():
    with pytest.raises(ValueError, match=r"'policy': the keys are \['actor', 'critic'\]"):
        Normalizer({"actor": 3, "critic": 5}).select("policy")
    with pytest.raises(ValueError, match="a plain array has no keys"):
        Normalizer(3).select("actor")
    with pytest.raises(ValueError, match="seen no batch"):
        Normalizer().select("actor")
