"""Sort a person's files into a model and a batch, by content, and refuse what is neither."""

from nanhunt.upload.opening import Upload, open_upload

__all__ = ["Upload", "open_upload"]
