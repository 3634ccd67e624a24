"""Three ways to run one recurrent layer in one direction, and the choice among them."""
