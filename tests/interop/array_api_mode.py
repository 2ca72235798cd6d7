"""SciPy and scikit-learn on lazy arrays, against themselves on NumPy. Run by test_scipy.py."""

import numpy as np
import sklearn
from scipy import cluster, fft, integrate, special, stats
from sklearn import decomposition, discriminant_analysis, linear_model, metrics, preprocessing

import draster as dr
from tests.array_api.tiny_chunks import stored

CALLS = {
    "softmax": lambda x, y: special.softmax(x, axis=1),
    "logsumexp": lambda x, y: special.logsumexp(x, axis=0),
    "erf": lambda x, y: special.erf(x),
    "dct": lambda x, y: fft.dct(x),
    "rfft": lambda x, y: fft.rfft(x, axis=0),
    "zscore": lambda x, y: stats.zscore(x),
    "skew": lambda x, y: stats.skew(x),
    "ttest_ind": lambda x, y: stats.ttest_ind(x[:20], x[20:]).pvalue,
    "trapezoid": lambda x, y: integrate.trapezoid(x),
    "whiten": lambda x, y: cluster.vq.whiten(x),
    "MinMaxScaler": lambda x, y: preprocessing.MinMaxScaler().fit_transform(x),
    "StandardScaler": lambda x, y: preprocessing.StandardScaler().fit_transform(x),
    "PCA": lambda x, y: decomposition.PCA(2, svd_solver="full").fit_transform(x),
    "Ridge": lambda x, y: linear_model.Ridge(solver="svd").fit(x, x[:, 0]).predict(x),
    "LDA": lambda x, y: discriminant_analysis.LinearDiscriminantAnalysis().fit(x, y).predict(x),
    "cosine": lambda x, y: metrics.pairwise.cosine_similarity(x),
}

if __name__ == "__main__":
    sklearn.set_config(array_api_dispatch=True)
    samples, labels = np.random.default_rng(0).normal(size=(40, 5)), np.arange(40) % 3
    for name, call in CALLS.items():
        expected = call(samples, labels)
        for make in (dr.asarray, stored):
            result = call(make(samples), make(labels))
            assert isinstance(result, dr.Array), (name, type(result))
            np.testing.assert_allclose(np.asarray(result), expected, atol=1e-10, err_msg=name)
        print(name)
