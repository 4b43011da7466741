"""Moving a user's model to a device, and the float32 context that predictions are made in."""

import pytest
import torch
import toys
from torch import nn

import caabench
from caabench.models.loading import load_model
from caabench.models.module_state import preserve_module_state
from caabench.runtime.devices import force_float32

OPTIONS = {"suite": "rotation+linf", "attack": "strong", "effort": "quick", "epsilon": "1/255"}


class PlainTensorConstants(nn.Module):
    """Its statistics are attributes, which `Module.to` does not move. It also creates a tensor."""

    def __init__(self):
        super().__init__()
        self.network = toys.small_cnn()
        self.mean, self.scales = torch.zeros(3, 1, 1), [torch.ones(3, 1, 1)]

    def forward(self, images):
        logits = self.network((images - self.mean) / self.scales[0])
        return logits + 0 * torch.arange(10, device=logits.device)


class RowRecurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(24, 16, batch_first=True), nn.Linear(16, 3, bias=False)

    def forward(self, images):
        return 50 * self.head(self.rnn(8 * images.transpose(1, 2).flatten(2) - 4)[0][:, -1])


def load_exported_constants():
    torch.export.save(torch.export.export(PlainTensorConstants(), (toys.generate_images(4),)), "model.pt2")
    return load_model("model.pt2").network


@pytest.mark.parametrize("build_model", [PlainTensorConstants, load_exported_constants])
def test_constants_follow_the_model_to_another_device(build_model):
    model = build_model()
    with preserve_module_state(model, torch.device("meta")) as moved:
        assert moved(torch.empty(4, 3, 8, 8, device="meta")).shape == (4, 10)
    torch.testing.assert_close(model(toys.generate_images(4)), toys.small_cnn()(toys.generate_images(4)))


@pytest.mark.parametrize("build_model", [PlainTensorConstants, load_exported_constants])
def test_model_with_constants_gives_the_verdicts_of_the_plain_one(device, build_model):
    actual, expected = (
        caabench.attack(model, *toys.data(16), precision="float32", **OPTIONS).robust.tolist()
        for model in (build_model(), toys.small_cnn())
    )
    assert actual == expected


def test_recurrent_model_has_gradients(device):
    model = RowRecurrent()
    report = caabench.evaluate(model, toys.data(16, model), **OPTIONS)
    assert report.clean_accuracy == 1 and not report.manifest.masks_gradients


def test_witnesses_from_any_device_verify_on_the_cpu(device):
    model, data = toys.small_cnn(), toys.data(64)
    caabench.evaluate(model, data, suite="full,rotation", out="run")
    verification = caabench.verify("run", model, data, device="cpu")
    assert verification.breaks > 100 and not verification.failures


def read_precision_settings():
    backends = torch.backends
    operators = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    return [operator.fp32_precision for operator in operators]


@pytest.fixture
def default_precision_afterwards():
    with force_float32(torch.device("cpu")):
        pass
    yield
    torch.backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True


@pytest.mark.usefixtures("default_precision_afterwards")
@pytest.mark.parametrize(
    "configure",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_both_tf32_interfaces_are_off_inside_and_restored_afterwards(configure):
    configure()
    before = read_precision_settings()
    with force_float32(torch.device("cpu")):
        assert read_precision_settings() == ["ieee"] * 4
        assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
    assert read_precision_settings() == before


def test_model_may_use_cudnn_flags(device):
    def call_without_cudnn(model, images):
        with torch.backends.cudnn.flags(enabled=False):
            return model(images)

    assert (
        caabench.evaluate(toys.WrappedModel(call_without_cudnn), toys.data(8), **OPTIONS).clean_accuracy == 1
    )
