"""The layers inside a module of your own, with your own training loop.

pip install .
python examples/own_module.py
"""

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from xgboost import XGBClassifier

import deeptlf_kernels as dk


class Model(nn.Module):
    """A softened booster, corrected by soft trees that read the booster's own splits."""

    def __init__(self, booster: XGBClassifier, sample: Tensor) -> None:
        super().__init__()
        self.booster = dk.SoftForest.from_model(booster, sample)
        self.correction = nn.Sequential(
            dk.TreeLinear(dk.Forest.from_model(booster).unique(), 32),
            nn.LayerNorm(32),
            dk.NeuroTree(32, 1, n_trees=16, depth=3),
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.booster(x) + self.correction(x)).squeeze(1)


def main(steps: int = 200) -> tuple[float, float]:
    torch.manual_seed(0)
    arrays = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
    x, x_test, y, y_test = (torch.tensor(array, dtype=torch.float32) for array in arrays)
    booster = XGBClassifier(n_estimators=10, max_depth=3, learning_rate=0.2)
    booster.fit(x.numpy(), y.numpy())

    model, loss = Model(booster, x), nn.BCEWithLogitsLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(steps):
        batch = torch.randint(len(x), (64,))
        optimizer.zero_grad()
        loss(model(x[batch]), y[batch]).backward()
        optimizer.step()

    margin = torch.from_numpy(booster.predict(x_test.numpy(), output_margin=True))
    before, after = loss(margin, y_test).item(), loss(model(x_test), y_test).item()
    print(f"held-out log loss: booster {before:.3f}, trained end to end {after:.3f}")
    return before, after


if __name__ == "__main__":
    main()
