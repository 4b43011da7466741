"""train_gat and train-gat: the recipes, the model file and the options."""

import json
from pathlib import Path

import pytest
import torch
import toys
from gat_helpers import CNN, are_weights_equal, create_train_command, read_metrics
from safetensors.torch import load_file
from torchvision.utils import save_image

import caabench
from caabench.models.loading import load_model
from caabench.training.gat_recipes import RECIPES

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def train(cli):
    return create_train_command(cli)


def generate_stripes(count):
    """Return horizontal and vertical stripes, which no color change or small rotation can confuse."""
    labels = torch.arange(count) % 2
    horizontal = (torch.arange(8) // 2 % 2 * 0.6 + 0.2)[:, None].expand(3, 8, 8)
    images = torch.where(labels.view(-1, 1, 1, 1) == 0, horizontal, horizontal.mT)
    return (images + 0.2 * (toys.generate_images(count) - 0.5)).clamp(0, 1), labels


# SGD needs more and smaller steps than Muon for a result that is independent of the seed and of rounding.
@pytest.mark.parametrize(
    ("images", "options"),
    [(144, {}), (144, {"loss": "trades"}), (400, {"recipe": "gat-fs", "steps": 1, "learning_rate": 0.02})],
)
@pytest.mark.slow
def test_training_from_scratch_makes_an_easy_task_robust(images, options):
    options = {"epochs": 4, "batch_size": 16, "learning_rate": 0.1, "validation": 8} | options
    trained = caabench.train_gat("resnet8", generate_stripes(images), **options)
    report = caabench.evaluate(trained.path, generate_stripes(40), attack="strong", effort="quick")
    assert trained.metrics[0]["robust_accuracy"] < 0.8
    assert report.worst_case["full"].robust_accuracy > 0.9


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_writes_a_model_that_evaluate_accepts(train, cli, recipe):
    result = train("--recipe", recipe, "--epochs", 2, "--batch-size", 24)
    assert result.status == 0, result.err
    assert result.out.startswith(str(Path("run/model.safetensors")))
    assert [row["epoch"] for row in read_metrics()] == [0, 1, 2]
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")
    assert not are_weights_equal(load_file("run/model.safetensors"), toys.small_cnn().state_dict())
    inputs = ("--model", CNN, "--weights", "run/model.safetensors", "--data", "toy.npz")
    assert cli("evaluate", *inputs, "--attack", "random", "--limit", 4).status == 0


def test_model_file_does_not_reference_user_code(train, cli):
    train("--epochs", 1)
    assert b"toys" not in Path("run/model.safetensors").read_bytes()
    cli("evaluate", "--model", "run/model.safetensors").assert_rejected("does not say which network")


@pytest.mark.parametrize("architecture", ["resnet8-conv", "compact-16", "wrn-10-1", "timm:test_byobnet"])
def test_model_file_stores_architecture_normalization_and_image_size(train, architecture):
    model = architecture.removeprefix("timm:")
    result = train(
        "--epochs", 1, "--normalize", "half", "--image-size", 32, "--recipe", "standard", model=model
    )
    assert result.status == 0, result.err
    loaded = load_model("run/model.safetensors")
    assert (loaded.architecture, loaded.image_size) == (architecture, 32)
    assert loaded.normalization.mean == loaded.normalization.std == (0.5, 0.5, 0.5)
    assert are_weights_equal(loaded.network.state_dict(), load_file("run/model.safetensors"))


def test_a_factory_may_return_an_exported_module(train):
    assert train("--epochs", 1, model=f"{toys.__file__}:exported_cnn").status == 0
    assert not are_weights_equal(load_file("run/model.safetensors"), toys.exported_cnn().state_dict())


def test_new_network_has_an_output_for_each_class_number(cli):
    for number, image in enumerate(toys.generate_images(12)):
        Path(f"flowers/{1 + number % 3}").mkdir(parents=True, exist_ok=True)
        save_image(image, f"flowers/{1 + number % 3}/{number}.png")
    result = cli("train-gat", "--model", "resnet8", "--data", "flowers", "--epochs", 1, "--out", "run")
    assert result.status == 0, result.err
    assert load_model("run/model.safetensors").network.eval()(toys.generate_images(1)).shape == (1, 4)


def test_exported_program_trains_and_loads_its_new_weights(train):
    program = torch.export.export(toys.small_cnn(), (toys.generate_images(4),))
    torch.export.save(program, "net.pt2")
    result = train("--epochs", 1, model="net.pt2")
    assert result.status == 0, result.err
    before, after = load_model("net.pt2"), load_model("net.pt2", "run/model.safetensors")
    assert not torch.allclose(before.network(toys.generate_images(4)), after.network(toys.generate_images(4)))


def test_train_gat_does_not_modify_the_model_or_the_random_state():
    model, state = toys.small_cnn(), torch.get_rng_state()
    caabench.train_gat(model, toys.data(40), epochs=1)
    assert are_weights_equal(model.state_dict(), toys.small_cnn().state_dict())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--epochs 1 --minutes 1", "not both"),
        ("--minutes nan", "minutes must be"),
        ("--learning-rate 0", "learning rate must be"),
        ("--recipe gat", "Did you mean"),
        ("--beta 3", "--loss trades"),
        ("--suite all", "one suite"),
        ("--recipe linf --suite full", "only on the suite linf"),
        ("--recipe standard --steps 3", "no attack"),
        ("--validation 80", "too few"),
        ("--epsilon 8", "8/255"),
        ("--augment mixup", "unknown augmentation"),
        ("--min-noise 8", "at most 1"),
        ("--min-noise 0", "above 0"),
        ("--min-noise 1 --recipe gat-f", "only to --recipe fast"),
        ("--min-noise 1 --suite semantic", "has no noise"),
    ],
)
def test_invalid_options_are_rejected_before_the_directory_is_created(train, arguments, message):
    train(*arguments.split()).assert_rejected(message)
    assert not Path("run").exists()


def test_command_line_overrides_the_config_file(train):
    text = (
        'recipe = "gat-f"\r\nminutes = 90\r\nbatch_size = 8\r\nsteps = 1\r\ninterval = ["rotation=-5:5"]\r\n'
    )
    Path("gat.toml").write_bytes(text.encode("utf-8-sig"))
    assert train("--config", "gat.toml", "--epochs", 1, "--batch-size", 24).status == 0
    stored = json.loads(Path("run/training.json").read_text())
    assert (stored["recipe"], stored["length"], stored["batch_size"]) == ("gat-f", "1 epochs", 24)
    assert stored["threat_model"]["rotation"] == [-5, 5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "Did you mean epochs"),
        ("epochs = 2.5", "--epochs"),
        ("epochs = true", "must be a number"),
        ('color-invariant = "no"', "true or false"),
        ("epsilon = 8/255", "TOML"),
        ("batch_size = 8\nbatch-size = 9", "twice"),
    ],
)
def test_invalid_config_file_is_rejected(train, text, message):
    Path("gat.toml").write_text(text)
    train("--config", "gat.toml").assert_rejected(message)
