"""A fleet member that turns token ids into token ids."""
