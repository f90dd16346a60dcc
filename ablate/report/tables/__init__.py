"""Report and runs as rows of text, which the terminal, the pages and wandb each lay out."""
