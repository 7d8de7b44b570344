"""From a user's data sets to checked and tokenized rows. None of it needs torch."""
