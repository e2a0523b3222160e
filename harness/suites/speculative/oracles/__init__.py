"""What can be wrong with a method's speculator, its output and its drafts."""
