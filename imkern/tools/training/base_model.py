"""The model that a run starts from."""

from imkern.on_transformers.folders import read_config
from imkern.on_transformers.spelling import load_tokenizer
from imkern.runtime.folders.folder import CONFIG, Folder
from imkern.runtime.storage import checksums


def checksum(folder: Folder) -> str:
    """A checksum of the model's weights, config and tokenizer, which may change under one name."""
    vocabulary = load_tokenizer(folder, read_config(folder)[0]).get_vocab()
    paths = [folder.file(CONFIG), folder.file("tokenizer_config.json"), *folder.weight_files()]
    return checksums.of_json([vocabulary, *(path and checksums.of_file(path) for path in paths)])
