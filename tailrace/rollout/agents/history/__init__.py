"""From an agent's history to the text of its prompt, at about the cost of what a turn adds."""
