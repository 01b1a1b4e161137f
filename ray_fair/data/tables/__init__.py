"""The reader of node tables and edge lists."""
