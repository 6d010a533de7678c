"""One run of a study: how well a support vector machine with these settings reads handwritten digits."""

import argparse
import json
import os

from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cost", type=float, required=True)
parser.add_argument("--gamma", type=float, required=True)
settings = parser.parse_args()

images, digits = load_digits(return_X_y=True)
scores = cross_val_score(SVC(C=settings.cost, gamma=settings.gamma), images, digits, cv=3)

with open(os.environ["PACKHORSE_RESULT"], "w") as file:
    json.dump({"accuracy": scores.mean(), "spread": scores.std()}, file)
