import copy
import io

import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose

import vecprep
from vecprep.nn import Normalize

DATA = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)) * 2 + 1000


def policy():
    torch.manual_seed(0)
    return torch.nn.Sequential(Normalize(3, clip=2.0), torch.nn.Linear(3, 2))


def standardized(x):
    exact = DATA.double()
    return ((x.double() - exact.mean(0)) / exact.std(0, correction=0)).clamp(-2, 2).float()


def test_learns_in_train_and_not_in_eval(path):
    module = Normalize(3, clip=2.0)
    assert_allclose(path.get(module(path.put(DATA.numpy()))), standardized(DATA), atol=1e-5)
    shifted = path.put(DATA.numpy() + 1)
    module(shifted, update=False)
    module.freeze()
    module(shifted)
    module.unfreeze()
    assert_allclose(path.get(module.eval()(shifted)), standardized(DATA + 1), atol=1e-5)
    assert module.normalizer.stats.count == 50
    assert_allclose(path.get(module.denormalize(path.put([0.0] * 3))), DATA.mean(0), rtol=1e-6)


def test_half_and_autocast_leave_the_statistics_in_float64():
    model = policy()
    with torch.autocast("cpu"), vecprep.use_device_path():
        model(DATA)
    model.half().eval()
    assert model(DATA).dtype == torch.float16
    assert model.state_dict()["0.var"].dtype == torch.float64
    assert_allclose(model.state_dict()["0.var"], DATA.double().var(0, correction=0), rtol=1e-12)
    assert model.float()(DATA).dtype == torch.float32


def test_follows_to_device():
    model = policy().to("meta")
    assert model(DATA.to("meta")).is_meta
    assert all(value.is_meta for value in model.state_dict().values())


def test_lives_in_the_models_state_dict():
    def nested():
        return torch.nn.ModuleDict({"inputs": Normalize({"a": 3, "b": {"c": ()}})})

    trained, loaded, file = nested(), nested(), io.BytesIO()
    batch = {"a": DATA, "b": {"c": DATA[:, 0]}}
    trained["inputs"].freeze({"a": 1})
    trained["inputs"](batch)
    torch.save(trained.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (loaded, copy.deepcopy(trained)):
        expected = copy.deepcopy(trained)["inputs"](batch)
        torch.testing.assert_close(other["inputs"](batch), expected, rtol=0, atol=0)
    assert loaded["inputs"].normalizer.stats["a"].feature_counts.tolist() == [100, 0, 100]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("0.var"), 'Missing key.*"0.var"'),
        (lambda state: state.update({"0.mean": torch.zeros(4)}), r"shape \(4,\), expected \(3,\)"),
        (lambda state: state["0.var"].fill_(torch.nan), "damaged"),
    ],
)
def test_a_state_that_does_not_fit_changes_no_statistics(change, message):
    trained, model = policy(), policy()
    trained(DATA)
    state = trained.state_dict()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state)
    assert model[0].normalizer.stats.count == 0


def test_from_normalizer_shares_and_files_open_without_torch_modules(tmp_path):
    normalizer = vecprep.Normalizer(3, clip=2.0)
    module = Normalize.from_normalizer(normalizer).eval()
    normalizer.update(DATA.numpy())
    assert_allclose(module(DATA), standardized(DATA), atol=1e-5)
    vecprep.save(module, tmp_path / "file")
    assert_allclose(vecprep.load_normalizer(tmp_path / "file").normalize(DATA), module(DATA))
    with pytest.raises(ValueError, match="no shape"):
        Normalize.from_normalizer(vecprep.Normalizer())


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("trained_on_device", [True, False])
@pytest.mark.filterwarnings("error:.*side effects")
@pytest.mark.slow
def test_torch_export(strict, trained_on_device):
    model = policy()
    model(DATA.clone().requires_grad_(trained_on_device))
    batch = {0: torch.export.Dim("batch")}
    exported = torch.export.export(model.eval(), (DATA,), dynamic_shapes=[batch], strict=strict)
    file = io.BytesIO()
    torch.export.save(exported, file)
    expected = model[1](standardized(DATA[:7] + 1))
    for runnable in (torch.export.load(io.BytesIO(file.getvalue())).module(), model):
        torch.testing.assert_close(runnable(DATA[:7] + 1), expected)


class PixelPolicy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inputs = Normalize({"image": (3, 4, 4), "state": 3}, channel_axis=1, clip=2.0)

    def forward(self, image, state):
        batch = self.inputs({"image": image, "state": state})
        return batch["image"].mean((2, 3)) + batch["state"]


@pytest.mark.slow
def test_onnx(tmp_path):
    images = torch.randint(256, (50, 3, 4, 4), generator=torch.Generator().manual_seed(0)).byte()
    model = PixelPolicy()
    model(images, DATA)
    batch = {0: torch.export.Dim("batch")}
    torch.onnx.export(
        model.eval(),
        (images, DATA),
        tmp_path / "policy.onnx",
        dynamic_shapes=[batch] * 2,
        dynamo=True,
    )
    session = onnxruntime.InferenceSession(
        tmp_path / "policy.onnx", providers=["CPUExecutionProvider"]
    )
    (result,) = session.run(None, {"image": images[:7].numpy(), "state": DATA[:7].numpy() + 1})
    pixels = images.numpy().astype(np.float64)
    image = (pixels[:7].mean((2, 3)) - pixels.mean((0, 2, 3))) / pixels.std((0, 2, 3))
    assert_allclose(result, image + standardized(DATA[:7] + 1).numpy(), atol=1e-5)


@pytest.mark.slow
def test_compiles_with_the_model():
    model = policy()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True)  # the real compiler, unlike elsewhere
    compiled(DATA[:25]).sum().backward()
    compiled(DATA[25:])
    assert_allclose(model[0].normalizer.stats.var, DATA.double().var(0, correction=0), rtol=1e-9)


@pytest.mark.slow
def test_a_strict_export_keeps_each_keys_statistics():
    images, model = torch.arange(50 * 48.0).reshape(50, 3, 4, 4), PixelPolicy()
    expected = model(images, DATA)
    exported = torch.export.export(model.eval(), (images, DATA), strict=True)
    torch.testing.assert_close(exported.module()(images, DATA), expected)


def test_a_frozen_module_resumes_frozen():
    trained, resumed = policy(), policy()
    trained(DATA)
    trained[0].freeze()
    resumed.load_state_dict(trained.state_dict())
    assert torch.equal(resumed(DATA + 1), trained(DATA + 1))


def test_statistics_written_by_hand_load():
    module = Normalize(2).eval()
    state = {"mean": torch.tensor([1, 2]), "var": torch.tensor([4, 4]), "count": torch.tensor(9)}
    assert module.load_state_dict(state, strict=False).missing_keys == ["ledger"]
    assert module(torch.tensor([3.0, 0.0])).tolist() == [1, -1]
    assert module.normalizer.stats.feature_counts.tolist() == [9, 9]


def test_statistics_can_be_edited_in_place_after_a_state_dict():
    module = Normalize(2)
    module(torch.tensor([[0.0, 0.0], [2.0, 4.0]]))
    stats, live = module.normalizer.stats, module.state_dict()
    mean, var = stats.mean, stats.var
    mean[:], var[:] = 3.0, 4.0
    torch.testing.assert_close(module.eval()(torch.tensor([[5.0, 1.0]])), torch.tensor([[1.0, -1]]))
    assert live["running_moments"][1, :2].tolist() == [3, 3]
    module.train()(torch.tensor([[7.0, 7.0], [7.0, 7.0]]))
    assert (mean.tolist(), stats.mean.tolist()) == ([3, 3], [5, 5])


def test_without_learn_in_forward_only_update_learns():
    module = Normalize(3, clip=2.0, learn_in_forward=False)
    module.update(torch.cat([DATA, DATA + 9]), mask=torch.arange(100) < 50)
    for each in module, copy.deepcopy(module), torch.jit.script(module):  # all in train()
        assert_allclose(each(DATA + 1), standardized(DATA + 1), atol=1e-5)
    module.eval().update(DATA)
    assert module.normalizer.stats.count == 50
    with pytest.raises(TypeError, match="learn_in_forward"):
        Normalize(3, learn_in_forward="no")


def test_an_actor_is_served_alone_from_a_file(tmp_path):
    trained = vecprep.Normalizer(clip=2.0)
    trained.update({"actor": DATA, "critic": 5 * DATA[:, :2]})
    vecprep.save(trained, tmp_path / "statistics")
    actor = vecprep.load_normalizer(tmp_path / "statistics").select("actor")
    module = Normalize.from_normalizer(actor, learn_in_forward=False)
    for served in actor, torch.jit.script(module), torch.export.export(module, (DATA,)).module():
        assert_allclose(served(DATA + 1), standardized(DATA + 1), atol=1e-5)
    assert actor.stats.count == 50
