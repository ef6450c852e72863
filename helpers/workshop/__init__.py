"""What an instructor needs: the offline bundle, the site and slides, and the class chart."""
