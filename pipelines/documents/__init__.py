"""Rows to documents: token ids and loss masks for text, token rows, conversations and pairs."""

from thdpack.pipelines.documents.detection import detect
from thdpack.pipelines.documents.encoded import Encoded
from thdpack.pipelines.documents.encoder import Encoder
from thdpack.pipelines.documents.fields import DetectedFormat, NoFieldsError, SourceKind, plain_name
from thdpack.pipelines.documents.tokenizer.loading import load_tokenizer
from thdpack.pipelines.documents.tokenizer.spec import TokenizerSpec

__all__ = [
    "DetectedFormat",
    "Encoded",
    "Encoder",
    "NoFieldsError",
    "SourceKind",
    "TokenizerSpec",
    "detect",
    "load_tokenizer",
    "plain_name",
]
