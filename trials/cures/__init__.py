"""From "does not fit" to the change that makes it fit: the cause, the levers to try, and the lines to write."""
