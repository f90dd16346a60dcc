"""Effects against compute: worth, trends and predictions."""
