import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from fastbird import metrics


@given(st.integers(0, 10**6), st.integers(2, 30), st.integers(2, 6))
def test_metrics_equal_scikit_learns_with_ties_and_absent_classes(seed, rows, classes):
    random = np.random.default_rng(seed)
    truth, scores = random.random((rows, classes)) < 0.25, random.integers(0, 6, (rows, classes)) / 5
    truth[:2, 0] = True, False
    found, ones = metrics.summary(truth, scores), np.ones((5, classes))
    present, both = truth.any(0), np.flatnonzero(truth.any(0) & ~truth.all(0))
    with_nocall = [np.c_[sets, ~sets.any(1)] for sets in (truth, scores >= 0.5)]
    assert found == pytest.approx(
        {
            "roc_auc": np.mean([reference.roc_auc_score(truth[:, at], scores[:, at]) for at in both]),
            "cmap": reference.average_precision_score(truth[:, present], scores[:, present]),
            "padded_cmap": reference.average_precision_score(np.r_[truth, ones], np.r_[scores, ones]),
            "lrap": reference.label_ranking_average_precision_score(truth, scores),
            "top1": np.mean([row[best] for row, best in zip(truth, scores.argmax(1), strict=True) if row.any()]),
            "row_f1": reference.f1_score(*with_nocall, average="samples"),
        }
    )
