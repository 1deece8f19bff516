import pytest
import torch
from torch import nn

from robustbench_lm.errors import InputError
from robustbench_lm.models.checkpoint import load_checkpoint
from robustbench_lm.models.classifier import Classifier
from robustbench_lm.models.weights import load_weights


@pytest.mark.parametrize("prefix", ["", "module.", "state_dict.model."])
@pytest.mark.parametrize(
    ("lacking", "message"),
    [
        (("mean", "std"), "lack the model's buffers mean, std"),
        (("mean", "net.bias"), 'Missing.*"mean".*bias'),
    ],
)
def test_what_the_weights_lack_is_named(prefix, lacking, message):
    model = Classifier(nn.Linear(2, 2), [0.5], [0.2])
    tensors = {prefix + name: value for name, value in model.state_dict().items() if name not in lacking}
    with pytest.raises(InputError, match=message):
        load_weights(model, tensors)


def test_names_that_all_differ_are_shown():
    with pytest.raises(InputError, match="start with 'weight', and the file's with 'kernel'"):
        load_weights(nn.Linear(2, 2), {"kernel": torch.ones(2, 2)})


def test_a_checkpoint_that_is_absent_is_not_called_damaged(tmp_path):
    with pytest.raises(InputError, match=r"absent.safetensors: no such file"):
        load_checkpoint(tmp_path / "absent.safetensors")
