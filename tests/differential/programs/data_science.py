"""pandas and scikit-learn."""

import numpy as np
import pandas as pd
import sklearn.base
import sklearn.linear_model
import sklearn.pipeline
import sklearn.preprocessing

VARIANTS = "script/callable", "module/callable"
PRICES = pd.DataFrame({"price": [1.0, 2.0, 3.0]})
CUTOFF = 1


def case_changed_frame(call):
    yield call(lambda: PRICES.price.sum())
    PRICES.loc[0, "price"] = 10
    yield call(lambda: PRICES.price.sum())


def case_query_variable(call):
    global CUTOFF
    CUTOFF = 2
    yield call(lambda: len(PRICES.query("price > @CUTOFF")))


def case_query_passed_as_argument(call):
    global CUTOFF
    CUTOFF = 5
    yield call(lambda expression: len(PRICES.query(expression)), "price > @CUTOFF")


@pd.api.extensions.register_dataframe_accessor("risk")
class RiskAccessor:
    def __init__(self, frame):
        self.frame = frame

    def get_exposure(self):
        return self.frame.price.max() * CUTOFF


def case_accessor(call):
    global CUTOFF
    CUTOFF = 3
    return call(lambda frame: frame.risk.get_exposure(), PRICES)


def case_method_added_to_library_class(call):
    pd.Series.get_range = lambda self: self.max() - self.min()
    return call(lambda: PRICES.price.get_range())


class Clipper(sklearn.base.TransformerMixin, sklearn.base.BaseEstimator):
    def __init__(self, limit=2):
        self.limit = limit

    def fit(self, features, target=None, sample_weight=None):
        self.is_fitted_ = True
        return self

    def transform(self, features):
        return np.minimum(features, self.limit)


def case_estimators(call):
    pipeline = sklearn.pipeline.make_pipeline(
        Clipper(), sklearn.preprocessing.FunctionTransformer(lambda x: x * 2), sklearn.linear_model.LinearRegression()
    )
    fitted = call(lambda: sklearn.base.clone(pipeline).fit([[0], [1], [3]], [0, 1, 2]))
    return type(fitted[0]) is Clipper, call(fitted.predict, [[5]]).round(6), call(Clipper(1).get_params)


def case_scikit_learn_configuration(call):
    with sklearn.config_context(transform_output="pandas"):
        return call(lambda: type(sklearn.preprocessing.StandardScaler().fit_transform(PRICES)).__name__)
