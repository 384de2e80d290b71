import numpy as np
import pytest

from deploykit.support.accuracy import sqnr_db
from deploykit.verification.collapse import MIN_SLICE_SQNR_DB, weakest_slices

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.standard_normal(1000).astype("float32")


def collapsed_slices(reference, actual):
    return [it for it in weakest_slices(reference, actual) if it.sqnr_db < MIN_SLICE_SQNR_DB]


def test_a_tenth_of_the_amplitude_is_20_db_and_equality_is_200():
    assert sqnr_db(VALUES, VALUES * 1.1) == pytest.approx(20, abs=1e-3)
    assert sqnr_db(VALUES, VALUES) == sqnr_db(VALUES * 0, VALUES * 0) == 200


@pytest.mark.parametrize(
    "actual", [VALUES[None], np.append(VALUES[:-1], np.nan), np.append(VALUES[:-1], np.inf)]
)
def test_another_shape_or_a_new_nan_is_the_worst(actual):
    assert sqnr_db(VALUES, actual) == -200


@pytest.mark.parametrize("mask", [-np.inf, np.finfo("float32").min])
def test_a_mask_value_hides_no_error(mask):
    reference, actual = (np.append(it, mask).astype("float32") for it in (VALUES, VALUES * 1.1))
    assert sqnr_db(reference, actual) == pytest.approx(20, abs=1e-3)


def test_labels_count_as_right_or_wrong():
    labels = np.arange(1000, 1100)
    assert sqnr_db(labels, np.append(labels[:-1], 1098)) == pytest.approx(20)


@pytest.mark.parametrize("shape", [(1, 10, 100), (1, 1000)])
def test_small_scores_beside_large_boxes_are_found_collapsed(shape):
    reference = np.concatenate([RANDOM.uniform(0, 320, 400), RANDOM.uniform(0, 1, 600)]).reshape(
        shape
    )
    actual = np.round(reference / 1.25) * 1.25
    assert sqnr_db(reference, actual) > 45
    found = collapsed_slices(reference, actual)
    assert found
    assert all(reference[it.index].max() <= 1 for it in found)


def test_single_logits_and_dead_channels_are_no_collapse():
    logits = VALUES[None]
    assert collapsed_slices(logits, np.round(logits / 0.1) * 0.1) == []
    features = np.maximum(RANDOM.standard_normal((1, 2, 256)) - [[0], [2.5]], 0)
    assert collapsed_slices(features, features * [[1], [0]]) == []
