"""The command line: parses arguments, calls the rest of the program, and prints the results."""
