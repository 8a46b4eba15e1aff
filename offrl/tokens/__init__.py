"""The only owner of dialogue-to-token conversion: markup, windows, trees and packing."""
