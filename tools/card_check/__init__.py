"""The parts of `make gpu-check`: its environment, the programs that it runs, and the file that it saves."""
