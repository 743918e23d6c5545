"""Sentence embeddings joined to `TreeLinear`, against the same network on plainly scaled columns.

    pip install ".[parquet]" pandas transformers
    python examples/text_and_table.py clothing_reviews.parquet [--rows N]

The table is Women's E-Commerce Clothing Reviews (N. Brooks, Kaggle, CC0), and the task is to tell
whether a review recommends the product. `transformers` downloads the text model.
"""

import argparse
import copy

import numpy as np
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss
from transformers import AutoModel, AutoTokenizer

import deeptlf_kernels as dk

TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# "Rating" is left out, because it all but gives the answer.
NUMBERS = ["Age", "Positive Feedback Count"]
LABELS = ["Clothing ID", "Division Name", "Department Name", "Class Name"]
WIDTH = 64


@torch.no_grad()
def embed(texts: list[str]) -> Tensor:
    """The mean of each text's token vectors, scaled to entries of about unit size."""
    tokenizer = AutoTokenizer.from_pretrained(TEXT_MODEL)
    model = AutoModel.from_pretrained(TEXT_MODEL).eval()
    means = torch.empty(len(texts), model.config.hidden_size)
    for batch in torch.tensor([len(text) for text in texts]).argsort().split(32):  # little padding
        tokens = tokenizer(
            [texts[i] for i in batch], padding=True, truncation=True, return_tensors="pt"
        )
        mask = tokens.attention_mask[:, :, None]
        means[batch] = (model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)
    return nn.functional.normalize(means) * means.shape[1] ** 0.5


class Joined(nn.Module):
    def __init__(self, table_layer: nn.Module, text_width: int) -> None:
        super().__init__()
        self.table, self.text = table_layer, nn.Linear(text_width, WIDTH)
        self.head = nn.Sequential(nn.ReLU(), nn.Dropout(0.3), nn.Linear(2 * WIDTH, 1))

    def forward(self, table: Tensor, text: Tensor) -> Tensor:
        return self.head(torch.cat([self.table(table), self.text(text)], dim=1)).squeeze(1)


def held_out_loss(layer: nn.Module, table: Tensor, text: Tensor, y: Tensor, parts: list) -> float:
    """The test loss after the epoch with the lowest validation loss."""
    train, *held_out = map(torch.from_numpy, parts)
    model = Joined(copy.deepcopy(layer), text.shape[1])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
    epochs = []
    for _ in range(12):
        model.train()
        for rows in train[torch.randperm(len(train))].split(128):
            optimizer.zero_grad()
            log_loss(model(table[rows], text[rows]), y[rows]).backward()
            optimizer.step()
        model.eval()
        epochs.append([log_loss(model(table[r], text[r]), y[r]).item() for r in held_out])
    return min(epochs)[1]


def main(reviews: pd.DataFrame) -> dict[str, list[float]]:
    torch.manual_seed(0)
    text = embed((reviews["Title"].fillna("") + ". " + reviews["Review Text"].fillna("")).tolist())
    X = reviews[NUMBERS + LABELS].astype({"Clothing ID": str})
    y = torch.tensor(reviews["Recommended IND"].to_numpy(), dtype=torch.float32)

    losses: dict[str, list[float]] = {"TreeLinear": [], "scaled columns": []}
    for seed in range(3):
        train, rest = train_test_split(np.arange(len(X)), test_size=0.4, random_state=seed)
        parts = [train, *np.array_split(rest, 2)]

        encoder = dk.TreeDrivenEncoder(unique=True).fit(X.iloc[train], y[train].long().numpy())
        layer = dk.TreeLinear(encoder.forest_, WIDTH)
        losses["TreeLinear"].append(held_out_loss(layer, encoder.to_tensor(X), text, y, parts))

        one_hot = OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=20)
        scaler = make_column_transformer(
            (StandardScaler(), NUMBERS), (one_hot, LABELS), sparse_threshold=0
        )
        scaled = torch.tensor(scaler.fit(X.iloc[train]).transform(X), dtype=torch.float32)
        linear = nn.Linear(scaled.shape[1], WIDTH)
        losses["scaled columns"].append(held_out_loss(linear, scaled, text, y, parts))

    for name, values in losses.items():
        print(f"text and {name}: test log loss {np.mean(values):.4f}", np.round(values, 4))
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", help="a Parquet file")
    parser.add_argument("--rows", type=int, help="use a random sample of this many rows")
    args = parser.parse_args()
    main(pd.read_parquet(args.table).sample(frac=1, random_state=0).iloc[: args.rows])
