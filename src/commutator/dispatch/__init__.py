"""Gets one tokenized request answered, by whichever workers it takes."""
