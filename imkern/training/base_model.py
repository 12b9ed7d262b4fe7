"""The model that a run starts from."""

from imkern import checksums
from imkern.folders.folder import CONFIG, Folder
from imkern.hf.folders import read_config
from imkern.hf.spelling import load_tokenizer


def checksum(folder: Folder) -> str:
    """A checksum of the model's weights, config and tokenizer, which may change under one name."""
    vocabulary = load_tokenizer(folder, read_config(folder)[0]).get_vocab()
    paths = [folder.file(CONFIG), folder.file("tokenizer_config.json"), *folder.weight_files()]
    return checksums.of_json([vocabulary, *(path and checksums.of_file(path) for path in paths)])
