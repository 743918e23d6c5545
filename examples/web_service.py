"""A web service for a model that XGBoost, LightGBM or CatBoost saved.

    pip install ./runtime flask gunicorn
    gunicorn --preload --workers 4 'examples.web_service:create_app("model.json")'
    curl localhost:8000/predict --json '{"age": 41, "plan": "monthly"}'

The body is one record, or a list of them. With `--preload` the model is read once, and the forked
workers share its memory.
"""

from typing import Any

import numpy as np
from flask import Flask, request
from werkzeug.exceptions import BadRequest, HTTPException

from deeptlf_runtime import TreeModel


def create_app(path: str) -> Flask:
    model = TreeModel.from_file(path)
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 10_000_000

    @app.post("/predict")
    def predict() -> dict[str, Any]:
        body = request.get_json()
        records = body if isinstance(body, list) else [body]
        if not records or not all(isinstance(record, dict) for record in records):
            raise BadRequest("send a record, or a list of records")
        try:
            return {"predictions": np.asarray(model.predict(records)).tolist()}
        except (ValueError, TypeError) as error:  # it names the key and the value
            raise BadRequest(str(error)) from None

    @app.errorhandler(HTTPException)
    def as_json(error: HTTPException) -> tuple[dict[str, Any], int]:
        return {"error": error.description}, error.code or 500

    return app
