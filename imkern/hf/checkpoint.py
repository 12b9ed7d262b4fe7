from imkern.folders.checkpoint import Checkpoint as Checkpoint
from imkern.folders.checkpoint import read_checkpoint as read_checkpoint
