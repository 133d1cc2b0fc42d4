"""Files in, validated and resolved policy out. Knows no host."""
