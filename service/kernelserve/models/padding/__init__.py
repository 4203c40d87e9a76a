"""`skip_padding`, which runs each row of a padded batch at its own length."""
