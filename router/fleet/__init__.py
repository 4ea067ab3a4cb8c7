"""The workers as the router knows them, their load, and the choice among them."""
