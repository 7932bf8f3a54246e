"""The modules in the hands of people who copy and ship models."""

import copy
import io
import pickle

import onnxruntime
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from vecprep.nn import Normalize, PopArt

DATA = 1000 + 2 * torch.randn(50, 3, generator=torch.Generator().manual_seed(0))
IMAGES = torch.randint(256, (50, 3, 4, 5), generator=torch.Generator().manual_seed(0)).byte()
EXPORTS = {"script": lambda model, _: torch.jit.script(model), "trace": torch.jit.trace}

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore::DeprecationWarning", "ignore:Guards may run slower on Python 3.13.0"
)
each_export = pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)


class Critic(torch.nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.inputs, self.head = Normalize(3, clip=1.5), PopArt(3, outputs)

    def forward(self, x):
        return self.head.denormalize(self.head(self.inputs(x)))

    def learn(self, x):
        self.inputs(x)
        self.head.update(5 * x[:, : self.head.out_features])
        return self


def shipped(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def test_a_copy_in_place_carries_the_statistics_and_learns_on(path):
    online, target, data = Critic().to(path.device), Critic().to(path.device), DATA.to(path.device)
    pairs = list(zip(target.state_dict().values(), online.state_dict().values(), strict=True))
    for shift in (0, 3):  # the same tensors serve for good
        online.train().learn(data + shift)
        for own, source in pairs:
            own.data.copy_(source)
        assert_close(target.eval()(data), online.eval()(data), rtol=0, atol=0)
    for model in (online, target):
        model.train().learn(data * 2).eval()
    assert_close(target(data), online(data))


def test_a_polyak_average_moves_each_number_once():
    online, target = Normalize(1), Normalize(1)
    online(torch.tensor([[6.0], [14.0]]))
    for own, source in zip(target.state_dict().values(), online.state_dict().values(), strict=True):
        own.copy_(0.75 * own + 0.25 * source)
    stats = target.normalizer.stats
    assert (stats.mean, stats.var, stats.count, stats.feature_counts) == (2.5, 4.75, 0.5, 0.5)


def test_a_state_dict_loads_as_it_is_now_or_as_it_was_copied():
    model, live, earlier, released = Critic().learn(DATA), Critic(), Critic(), Critic()
    state = model.state_dict()
    snapshot = copy.deepcopy(state)
    model.learn(DATA[:7].where(DATA[:7] > 1000, 1000))
    live.load_state_dict(state), earlier.load_state_dict(snapshot)
    released.load_state_dict({k: v for k, v in snapshot.items() if "feature_counts" not in k})
    assert_close(live.eval()(DATA), model.eval()(DATA), rtol=0, atol=0)
    for loaded, count in [(live, 57), (earlier, 50), (released, 50)]:
        assert loaded.inputs.normalizer.stats.feature_counts.tolist() == [count] * 3
    snapshot["inputs.count"].fill_(9)
    earlier.load_state_dict(snapshot)
    assert earlier.inputs.normalizer.stats.feature_counts.tolist() == [9] * 3


def test_safetensors_saves_the_whole_model(tmp_path):
    model, loaded = Critic().learn(DATA).eval(), Critic().eval()
    safetensors.torch.save_model(model, tmp_path / "file")
    safetensors.torch.load_model(loaded, tmp_path / "file")
    assert_close(loaded(DATA), model(DATA), rtol=0, atol=0)


@pytest.mark.parametrize(
    "export",
    [
        *EXPORTS.values(),
        pytest.param(lambda module, x: torch.export.export(module, (x,)), marks=pytest.mark.slow),
        pytest.param(
            lambda module, x: torch.export.export(module, (x,), strict=True), marks=pytest.mark.slow
        ),
    ],
)
def test_an_export_needs_statistics_and_cannot_learn(export):
    for module in (Normalize(3), PopArt(3, 3)):
        with pytest.raises(RuntimeError, match="never seen data"):
            export(module.eval(), DATA)
    model = Critic().learn(DATA)
    with pytest.raises(RuntimeError, match=r"call eval\(\) first"):
        export(model, DATA)
    assert model.inputs.normalizer.stats.count == 50
    model.inputs.freeze()
    export(model, DATA)


@pytest.mark.slow
def test_a_module_without_data_runs_and_compiles_in_eval():
    module, x = Normalize(3).eval(), DATA - 1000
    torch.compiler.reset()
    assert_close(module(x), x)
    assert_close(torch.compile(module, fullgraph=True, backend="eager")(x), x)


@pytest.mark.parametrize("training", [False, True])
def test_a_module_compiles_after_its_normalizer_has_served_arrays(training):
    module, x = Normalize(3), DATA.numpy()
    module.normalizer(x), module.normalizer.normalize(x)
    module.train(training)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    assert_close(compiled(DATA), torch.from_numpy(module.normalizer.normalize(x)))


def test_statistics_that_were_assigned_export():
    module = Normalize(1).eval()
    module.normalizer.stats.mean = [2.0]
    assert torch.jit.script(module)(torch.tensor([3.0])).tolist() == [1]


@each_export
@pytest.mark.parametrize("outputs", [1, 2])
def test_torchscript_keeps_the_statistics_and_the_original_goes_on(export, outputs):
    model = Critic(outputs).learn(DATA).eval()
    inputs, expected = model.inputs, model(DATA + 1)
    exported = export(model, DATA[:1])
    assert_close(shipped(exported)(DATA + 1), expected)
    assert model.inputs is inputs
    model.train().inputs(DATA + 5)
    assert inputs.normalizer.stats.count == 100
    assert_close(exported(DATA + 1), expected)
    assert_close(export(model.eval(), DATA[:1])(DATA), pickle.loads(pickle.dumps(model))(DATA))


@each_export
@pytest.mark.parametrize(
    ("options", "x"),
    [
        ({"channel_axis": 1}, IMAGES),
        ({"channel_axis": -1, "center": False, "clip": None}, IMAGES),
        ({"channel_axis": -2, "dtype": "float16"}, IMAGES),
        ({"epsilon_mode": "std", "epsilon": 0.5}, DATA.double() + 1e9),
        ({"dtype": "float64"}, DATA[:, 0]),
        ({}, DATA + 1e6),
    ],
)
def test_torchscript_follows_the_options(export, options, x):
    module = Normalize(tuple(x.shape[1:]), **options)
    expected = module(x)
    assert_close(shipped(export(module.eval(), x[:2]))(x), expected)


class Keyed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inputs = Normalize({"image": (3, 4, 5), "state": 3, "id": None}, channel_axis=1)

    def forward(self, image, state):
        batch = self.inputs({"image": image, "state": state, "id": state})
        return batch["image"], batch["state"], batch["id"]


@each_export
def test_torchscript_takes_dicts(export):
    model = Keyed()
    expected = model(IMAGES, DATA)
    assert_close(shipped(export(model.eval(), (IMAGES[:1], DATA[:1])))(IMAGES, DATA), expected)
    twin = copy.deepcopy(model).train()
    assert_close(twin(IMAGES, DATA), expected)
    assert [m.inputs.normalizer.stats["state"].count for m in (model, twin)] == [50, 100]


def test_what_a_script_refuses():
    with pytest.raises(TypeError, match="flat dict"):
        torch.jit.script(Normalize({"a": {"b": 3}}))
    with pytest.raises(torch.jit.Error, match=r"shape \[3\] do not fit \[50, 1\]"):
        torch.jit.script(Critic().learn(DATA).eval())(DATA[:, :1])


@pytest.mark.slow
def test_onnx_by_tracing(tmp_path):
    model, file = Critic().learn(DATA).eval(), tmp_path / "model.onnx"
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model, (DATA[:1],), file, dynamo=False, **names)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    (result,) = session.run(None, {"x": DATA.numpy()})
    assert_close(torch.from_numpy(result), model(DATA), rtol=0, atol=1e-3)  # a float32 near 5000
