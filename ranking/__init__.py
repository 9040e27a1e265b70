"""What each user chose before: item-to-item weights and trends, fitted outside the story."""
