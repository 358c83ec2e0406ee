"""all-MiniLM-L6-v2, run by ONNX Runtime on the CPU."""

from collections.abc import Sequence
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnledger_domain.errors import InvalidArgument, MissingExtra, StoreError
from turnledger_domain.values import checked_count
from turnledger_infrastructure import forks

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_MODEL, _TOKENIZER = "onnx/model.onnx", "tokenizer.json"
_MOST_TOKENS = 256


def require_semantic_extra(*modules: str) -> None:
    for module in modules:
        try:
            import_module(module)
        except ImportError:
            raise MissingExtra(f"Semantic search needs {module}", extra="semantic") from None


class MiniLM(forks.Resource):
    """An `Embedder` for English. It needs the `semantic` extra, and loads its model on first use.

    The model comes from the Hugging Face hub, or from a `folder` that has `tokenizer.json` and
    `model.onnx` or `onnx/model.onnx`. `threads` limits the cores that it uses.
    """

    name = "all-MiniLM-L6-v2"

    def __init__(
        self, *, folder: str | PathLike[str] | None = None, threads: int | None = None
    ) -> None:
        require_semantic_extra("numpy", "onnxruntime", "tokenizers")
        if folder is None:
            require_semantic_extra("huggingface_hub")
        self._files = None if folder is None else _files_in(Path(folder))
        self._threads = 0 if threads is None else checked_count(threads, "threads", least=1)
        self._lock = forks.ForkSafeLock()
        self._loaded: tuple[Any, Tokenizer] | None = None
        forks.watch(self)

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        """One vector for each text. The first call loads the model."""
        import numpy as np

        with self._lock:
            model, tokenizer = self._loaded = self._loaded or self._load()
        vectors = []
        # One at a time, so that no time goes on padding and no vector depends on its batch.
        for text in texts:
            ids = np.array([tokenizer.encode(text).ids], dtype=np.int64)
            given = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "token_type_ids": np.zeros_like(ids),
            }
            vectors.append(model.run(["last_hidden_state"], given)[0][0].mean(axis=0).tolist())
        return vectors

    def after_fork(self) -> None:
        """The model's threads stayed with the parent, and freeing it would wait for them."""
        if self._loaded:
            forks.abandon(self._loaded)
        self._loaded = None

    def _load(self) -> tuple[Any, "Tokenizer"]:
        import onnxruntime  # type: ignore[import-untyped]
        from tokenizers import Tokenizer

        model_file, tokenizer_file = self._files or (_fetched(_MODEL), _fetched(_TOKENIZER))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        try:
            tokenizer = Tokenizer.from_file(str(tokenizer_file))
            tokenizer.no_padding()
            tokenizer.enable_truncation(_MOST_TOKENS)
            model = onnxruntime.InferenceSession(model_file, options, ["CPUExecutionProvider"])
            return model, tokenizer
        except Exception as error:  # Neither library has a base class of its own.
            raise StoreError(
                f"The model in {tokenizer_file.parent} could not be loaded: {error}"
            ) from error


def _files_in(folder: Path) -> tuple[Path, Path]:
    models = [file for file in (folder / "model.onnx", folder / _MODEL) if file.is_file()]
    if not models or not (folder / _TOKENIZER).is_file():
        raise InvalidArgument(
            f"{folder} does not hold the model. Put {_MODEL} and {_TOKENIZER} there, from "
            f"{_REPOSITORY} on the Hugging Face hub."
        )
    return models[0], folder / _TOKENIZER


def _fetched(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # A cached copy needs no network, and stays the model that made the stored vectors.
    if isinstance(cached := try_to_load_from_cache(_REPOSITORY, name), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(_REPOSITORY, name))
    except Exception as error:
        raise StoreError(
            f"{_REPOSITORY} could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}). Try again, or use a copy with MiniLM(folder=...).",
            retryable=True,
        ) from error
