from imkern.folders.sentences import EmbedderSettings

Settings = EmbedderSettings
