"""Language models: text with exactly the model's own law, made faster by speculation."""

from fairdraw.language.engine import BusyError, Engine, Job
from fairdraw.language.generation import Generation, Piece, generate, generate_many, stream
from fairdraw.language.judging import Predicted, predict
from fairdraw.language.merging import Merged, merge
from fairdraw.language.model import TextModel, load_model
from fairdraw.language.options import Options
from fairdraw.language.predictor import Predictor
from fairdraw.language.prompt_table import TableResult, generate_table
from fairdraw.language.text import token_texts
from fairdraw.language.verification import Verdict, acceptance, residual, verify

__all__ = [
    "BusyError",
    "Engine",
    "Generation",
    "Job",
    "Merged",
    "Options",
    "Piece",
    "Predicted",
    "Predictor",
    "TableResult",
    "TextModel",
    "Verdict",
    "acceptance",
    "generate",
    "generate_many",
    "generate_table",
    "load_model",
    "merge",
    "predict",
    "residual",
    "stream",
    "token_texts",
    "verify",
]
