"""Read a batch, bind it to a model's inputs, and write a repaired one."""

from nanhunt.batch.binding import bind
from nanhunt.batch.entries import Entries, entries_of
from nanhunt.batch.model import Array, Batch, InputSpec, Signature
from nanhunt.batch.readers import read_entries
from nanhunt.batch.writing import write_batch

__all__ = [
    "Array",
    "Batch",
    "Entries",
    "InputSpec",
    "Signature",
    "bind",
    "entries_of",
    "read_entries",
    "write_batch",
]
