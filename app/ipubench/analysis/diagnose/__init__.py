"""Does the loader or the model hold a job back?"""
