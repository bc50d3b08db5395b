"""How the pretrained ODEs are trained: from sources of features, through tasks, to weights."""
