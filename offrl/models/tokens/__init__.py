"""The only owner of dialogue-to-token conversion: prompt formats, chat templates, windows, trees and packing."""
