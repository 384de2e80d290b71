"""The kind of an output comes from a declaration or from the model's library, never its shape."""

import pytest
import torch
import transformers
from torch import nn

from deploykit import BadInputError
from deploykit.frontend.loading import model_of
from tests.support.models import Function

TOKENS = (torch.randint(50, (1, 6)),)


def bert(head, **settings):
    sizes = {"vocab_size": 50, "dim": 8, "n_layers": 1, "n_heads": 1, "hidden_dim": 8}
    return getattr(transformers, f"DistilBert{head}")(
        transformers.DistilBertConfig(**sizes | settings)
    )


def kinds(module, example=TOKENS, declared=None):
    return model_of("net", module.eval(), example, output_kinds=declared).output_kinds


@pytest.mark.parametrize(
    ("head", "settings", "known"),
    [
        ("ForSequenceClassification", {}, ["logits"]),
        ("ForTokenClassification", {}, ["logits"]),
        ("ForQuestionAnswering", {}, ["start_logits", "end_logits"]),
        ("ForSequenceClassification", {"num_labels": 1}, []),
        ("ForSequenceClassification", {"problem_type": "multi_label_classification"}, []),
        ("Model", {}, []),
    ],
)
def test_the_heads_of_transformers_are_known(head, settings, known):
    assert kinds(bert(head, **settings)) == dict.fromkeys(known, "logits")


@pytest.mark.parametrize(
    ("last_step", "known"),
    [(lambda y: y, {"output": "logits"}), (torch.sigmoid, {}), (torch.Tensor.sigmoid_, {})],
)
def test_logits_are_followed_through_a_wrapper_only_if_it_leaves_them_alone(last_step, known):
    inner = bert("ForSequenceClassification")
    assert kinds(Function(lambda ids: last_step(inner(ids).logits), inner)) == known


@pytest.mark.parametrize(("classes", "kind"), [(5, "logits"), (0, "embedding")])
def test_a_model_of_timm_is_known_by_its_package_and_its_classes(classes, kind):
    members = {"__module__": "timm.models.resnet", "num_classes": classes, "forward_head": None}
    model = type("ResNet", (nn.Linear,), members)(4, classes or 7)
    assert kinds(model, (torch.randn(1, 4),)) == {"output": kind}


def test_a_classifier_of_the_users_own_is_not_guessed_but_can_be_declared():
    model, example = Function(lambda x: {"logits": x, "best": x.argmax(1)}), (torch.randn(1, 10),)
    assert kinds(model, example) == {}
    assert kinds(model, example, "logits") == {"logits": "logits"}
    assert kinds(bert("ForSequenceClassification"), declared="signal") == {"logits": "signal"}


@pytest.mark.parametrize(
    ("declared", "said"),
    [
        ("logit", "has the kind 'logit'.\nUse one of signal, logits"),
        (["logits"], "has the kind"),
        ({"score": "logits"}, "names 'score'.\nUse one of scores, best"),
        ({"best": "embedding"}, "calls best embedding, but it is torch.int64"),
    ],
)
def test_a_mistake_in_the_declaration_is_named(declared, said):
    with pytest.raises(BadInputError, match=said):
        kinds(
            Function(lambda x: {"scores": x, "best": x.argmax(1)}), (torch.randn(1, 4),), declared
        )
