"""What the commands do, a file each. `cli` parses their arguments and prints their results."""
