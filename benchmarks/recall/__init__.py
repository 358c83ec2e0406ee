"""How much of a question's evidence search finds, in three public sets of conversations."""
