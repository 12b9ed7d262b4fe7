// What the decoder takes each thing in a text to cost, in tenths of a nat.
//
// Hardened folders and their certificates depend on all of csrc/text, so a change of what it reads
// needs a new format of spelling.
#pragma once

#include <algorithm>

namespace imkern::text {

// Each stretch of a text is read in one of these. A few disguised words are evidence of more, and
// in another language an unknown word is no sign of a slip.
enum Mode { kHonest, kDisguised, kForeign, kModes };

constexpr int kNever = 100000;

// Of a change to the text.
struct Price {
  int honest = 0, disguised = 0;

  Price operator+(Price other) const {
    return {honest + other.honest, disguised + other.disguised};
  }
  Price& operator+=(Price other) { return *this = *this + other; }
};

namespace price {

// A word pays for its first change of a kind, and less for each further one.
constexpr Price kSpacing{70, 25}, kSameGap{5, 3}, kOtherGap{30, 15}, kLongerGap{5, 3};
constexpr Price kSplit{80, 50}, kSplitByPicture{40, 20};
constexpr Price kSplitByConnector{110, 50};  // a hyphen or an underscore, as honest words have
constexpr Price kStandIn{50, 25}, kNextStandIn{15, 7}, kAtAnEnd{25, 0};  // a digit or a symbol
constexpr Price kLookAlike{30, 15}, kNextLookAlike{7, 3}, kMasked{50, 25}, kHidden{5, 5};
constexpr Price kDoubled{60, 40}, kStretched{50, 20}, kNextStretched{15, 10};
constexpr Price kJoin{70, 20}, kInvisibleJoin{5, 5}, kAfterNumber{20, 10}, kMixedCase{10, 10};
constexpr Price kLikelySlip{60, 50}, kOtherSlip{80, 65}, kFirstLetter{10, 10},
    kSecondSlip{-10, -15};
constexpr Price kLetterForSpace{80, 70}, kDigitForSpace{70, 60};
constexpr Price kGapForLetter{90, 70}, kNoVowel{kNever, 15};
constexpr Price kScrambled{130, 55}, kReversed{kNever, 45}, kSymbolForSpace{10, 7};
constexpr Price kOnlyIfDisguised{kNever, 0}, kAfterHump{kNever, 10}, kOnlyDigits{kNever, 30};
constexpr Price kLikeCode{kNever, 50};  // so that "60th" or "W1N" is little evidence of a disguise

}  // namespace price

namespace cost {

constexpr int kUnknown = 80, kName = -30, kAbbreviation = -40, kAccent = 30;  // and its letters'
constexpr int kAffix = 55;  // an unknown word that is a known one with a prefix or an ending
constexpr int kNumber = 50, kDigit = 16, kSymbol = 40, kPicture = 60, kMoreSpace = 10;
constexpr int kInitials = 110, kCamelCase = 20;
constexpr int kOtherScript = 120, kOtherLetter = 30;
constexpr int kBesideDigits = 10, kWordAfterDigits = 45, kBetweenScripts = 80;
constexpr int kForeignWord = 15, kForeignLetter = 26, kChangeIfForeign = 70;
constexpr int kCleanIfDisguised = 15, kEnterDisguised = 130, kEnterForeign = 100, kLeave = 10;
constexpr int kMostBonus = 30;  // that a word gets for the word before it
constexpr int kCommon = 110;    // an honest text is seldom changed into a word that costs more
constexpr int kEveryday = 95;  // a word that costs less is believed even where it looks like a code

// Of words in another alphabet. A rare glyph that has a letter's shape is evidence by itself.
constexpr int kEnterAlphabet = 80, kSkippedWord = 20, kMixing = 25;
constexpr int kWordEnd = 20, kDearestGlyph = 33;
constexpr int kShape = 7, kRareShape = -12, kSharedLetter = 55;
constexpr int kFreeLetter[7] = {32, 30, 28, 25, 21, 15, 7};  // when 0, 4, 8, ... letters are taken
constexpr int kEnglishLetters[26] = {25, 42, 36, 32, 21, 38, 39, 28, 27, 65, 49, 32, 37,
                                     27, 26, 40, 69, 28, 28, 24, 36, 46, 37, 65, 39, 72};
constexpr int kSavedInWords = 6;  // how much less a letter costs in a known word than alone

}  // namespace cost

}  // namespace imkern::text
