"""Whether a file holds a key or a token, by its name or by its contents."""

from __future__ import annotations

import posixpath
import re

from p2psync._checkpoints import names
from p2psync._checkpoints.contents import Kind
from p2psync._checkpoints.formats import torch_outline
from p2psync._checkpoints.source.examine import Examined
from p2psync._store.files.held import HeldFile

_KEY, _TOKEN = "a private key", "an access token"
_NAMES = {
    r"id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub$).*|.*\.(key|p12|pfx|ppk|jks|keystore)": _KEY,
    r"((.*[._-])?(hf|hub|huggingface|wandb|api|access|auth|github|gh|openai)[._-]?(token|key)s?|token|stored_tokens"
    r"|(.*[._-])?(credentials?|secrets?))(\.(txt|json|ya?ml|toml|ini|cfg))?|.*\.(env|token)|\.env\..*|[._]?netrc"
    r"|kaggle\.json|rclone\.conf": _TOKEN,
}
# Encoded data has a short prefix by chance, and then runs on. A pickle has a few such letters after a string.
_ENDS = rb"(?![\w-]{12})"
# Not the end of a word such as "task-". A line break may be written as an escape.
_SK = rb"sk-(?<![^\\][a-z]sk-)"
# Each begins with plain text, which makes the search fast, and is too exact to match prose or a placeholder.
_CONTENTS = {
    rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\n|\\r)+(?:[A-Za-z0-9+/]{40}|Proc-Type|Version|Comment)": _KEY,
    rb"PuTTY-User-Key-File-\d:": _KEY,
    rb"AGE-SECRET-KEY-1[A-Z0-9]{58}": _KEY,
    rb'"p2psync-identity"\s*:\s*\d': "a p2psync identity",
    rb"p2ps\d[a-z0-9]{48}": "a p2psync ticket",
    rb"P2PSYNC_KEY\W{1,4}[0-9a-fA-F]{64}": "a p2psync key",
    rb"hf_(?=[A-Za-z]{0,33}[a-z])(?=[A-Za-z]{0,33}[A-Z])[A-Za-z0-9]{34}" + _ENDS: _TOKEN,
    rb"gh[pousr]_[A-Za-z0-9]{36}" + _ENDS: _TOKEN,
    rb"github_pat_\w{60}": _TOKEN,
    rb"glpat-[\w-]{20}": _TOKEN,
    _SK + rb"(?=[\w-]{0,40}[A-Z])(?:(?:proj|ant|svcacct)-[\w-]{40}|[A-Za-z0-9]{48}" + _ENDS + rb")": _TOKEN,
    rb"xox[abpr]-\d{8,}-[\w-]{10}": _TOKEN,
    rb"secret_access_key\W{1,6}[A-Za-z0-9+/]{40}": _TOKEN,
    rb"SECRET_ACCESS_KEY\W{1,6}[A-Za-z0-9+/]{40}": _TOKEN,
    rb"WANDB_API_KEY\W{1,6}\w{40}": _TOKEN,
    rb"wandb(?:_v1_\w{60}|.{0,24}?(?:key|login|token).{1,16}?(?<![0-9a-f])[0-9a-f]{40}(?![0-9a-f]))": _TOKEN,
}
_PATTERNS = {re.compile(pattern, re.DOTALL): what for pattern, what in _CONTENTS.items()}
# In DER, PKCS #8, PKCS #1 and SEC 1 each open a sequence with a version number, which no public file does.
_DER_KEY = re.compile(rb"(?s)0(?:[\0-\x7f]|\x81.|\x82..)\x02\x01(?:\0(?:0.\x06|\x02[\x81\x82])|\x01\x04)")
_BLOCK_BYTES, _OVERLAP_BYTES = 1 << 20, 256


def secret_in(path: str, file: HeldFile, found: Examined) -> str | None:
    """What it holds, such as "a private key". Text is searched to its end, and a pickle but for its tensors."""
    name = posixpath.basename(path).lower()
    if not found.has_tensors and (
        what := next((it for named, it in _NAMES.items() if re.fullmatch(named, name)), None)
    ):
        return what
    if names.is_vocabulary(path):  # made from whatever its corpus held, and no model works without it
        return None
    if found.kind in (Kind.TORCH, Kind.PICKLE) and (pickled := torch_outline.pickle_of(file)):
        return _search(pickled)
    if found.kind is Kind.SAFETENSORS:
        return _search(found.header or b"")
    if _DER_KEY.match(file.read(0, 16)):
        return _KEY
    starts = range(0, min(file.size, _BLOCK_BYTES) if found.is_binary else file.size, _BLOCK_BYTES)
    return next(filter(None, (_search(file.read(start, _BLOCK_BYTES + _OVERLAP_BYTES)) for start in starts)), None)


def _search(data: bytes) -> str | None:
    return next((what for pattern, what in _PATTERNS.items() if pattern.search(data)), None)
