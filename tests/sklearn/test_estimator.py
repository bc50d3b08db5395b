import doctest
import pickle

import numpy as np
import pytest
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from hdfa_plugins.sklearn import HDFAClassifier, _classifier

X, NUMBERS = load_wine(return_X_y=True, as_frame=True)
Y = np.array(["red", "amber", "white"])[NUMBERS]


@parametrize_with_checks([HDFAClassifier()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_search_over_a_pipeline_survives_pickle():
    pipeline = make_pipeline(StandardScaler(), HDFAClassifier())
    search = GridSearchCV(pipeline, {"hdfaclassifier__rank": np.array([1, 8])}, cv=2).fit(X, Y)
    assert search.best_score_ > 0.9
    assert search.best_estimator_[-1].model_.settings.rank in (1, 8)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(X), search.predict(X))


def test_partial_fit_takes_new_classes_in_any_order():
    model = HDFAClassifier().partial_fit(X[Y == "white"], Y[Y == "white"], classes=["red", "white"])
    assert model.predict_proba(X[:1]).tolist() == [[0, 1]]
    model.partial_fit(X[Y != "white"], Y[Y != "white"])
    assert model.classes_.tolist() == ["amber", "red", "white"]
    assert model.feature_names_in_.tolist() == list(X.columns)
    np.testing.assert_allclose(
        model.predict_proba(X), HDFAClassifier().fit(X, Y).predict_proba(X), atol=0.005
    )
    whites = HDFAClassifier().fit(X[Y == "white"], Y[Y == "white"])
    assert whites.is_unknown(X[Y == "red"]).mean() > 0.9


def test_a_refused_fit_changes_nothing():
    model = HDFAClassifier().fit(X, Y)
    with pytest.raises(ValueError, match="row 1"):
        model.fit([[0.0], [1.0]], ["a", np.nan])
    with pytest.raises(ValueError, match="Unknown label type"):
        model.fit([[0.0], [1.0]], [0.5, 1.2])
    assert model.score(X, Y) > 0.97


def test_the_docstrings_example_runs():
    failed, tried = doctest.testmod(_classifier)
    assert tried and not failed
