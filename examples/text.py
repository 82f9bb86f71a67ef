"""Goes from text, through a HashingVectorizer of a million columns, to a classifier.

The text is at hand wherever dask_boost is installed: paragraphs of SciPy's docstrings, labelled by
the subpackage that they are from.
"""

import ast
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import scipy
from distributed import Client
from sklearn.feature_extraction.text import HashingVectorizer

import dask_boost

TOPICS = ["stats", "signal", "optimize", "linalg"]
PARAMS = {"objective": "multi:softmax", "num_class": len(TOPICS), "learning_rate": 0.5}
VECTORIZER = HashingVectorizer(n_features=2**20, alternate_sign=False, norm=None, dtype=np.float32)


def read_paragraphs(topic):
    paragraphs = []
    for path in sorted((Path(scipy.__file__).parent / topic).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                paragraphs += (ast.get_docstring(node) or "").split("\n\n")
    texts = pd.Series([text for text in paragraphs if len(text.split()) >= 20]).drop_duplicates()
    return pd.DataFrame({"text": texts, "topic": TOPICS.index(topic)})


def vectorize(texts):
    """A Dask array of CSR blocks. Dask cannot tell its width or its kind of block by itself."""
    blocks = texts.astype(object).to_dask_array()
    return blocks.map_blocks(
        VECTORIZER.transform,
        new_axis=1,
        chunks=(blocks.chunks[0], VECTORIZER.n_features),
        meta=VECTORIZER.transform([""]),
    )


def main():
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        table = dd.from_map(read_paragraphs, TOPICS, meta={"text": str, "topic": int}).persist()
        train, holdout = table.random_split([0.8, 0.2], random_state=0)
        dtrain = dask_boost.DaskQuantileDMatrix(client, vectorize(train["text"]), train["topic"])
        out = dask_boost.train(client, PARAMS, dtrain, 40)
        predicted = dask_boost.predict(client, out, vectorize(holdout["text"])).compute()
        actual = holdout["topic"].compute()
    print(out["report"])
    print(f"The model has {out['booster'].num_features():,} columns.")
    print(f"Holdout accuracy: {np.mean(predicted == actual):.3f}")
    print(f"Always guessing the commonest topic: {actual.value_counts(normalize=True).max():.3f}")


if __name__ == "__main__":
    main()
