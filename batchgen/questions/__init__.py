"""What a job asks: each question's identity, its compiled form, and a row's prompt for it."""
