"""Opening an agent: its tokens, hidden states and explanations, and saving it as it is."""
