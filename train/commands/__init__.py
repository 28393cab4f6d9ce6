"""The commands that need torch. They import it only once they run."""
