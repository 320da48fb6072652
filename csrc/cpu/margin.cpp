// A classifier's margins and their gradient, a row of logits a task.
#include "math/margin.h"

#include "cpu/parallel.h"

namespace qnorm::cpu {

template <class T>
void class_margins(const ClassMargins<T>& op, const Context& context) {
  parallel_for(op.rows, op.rows * op.classes, context, [&](int64_t row) {
    const int64_t label = op.label_of(row);
    T* slope = op.slope + row * op.classes;
    // The slope's memory first holds the ranks.
    for (int64_t i = 0; i < op.classes; ++i) slope[i] = op.rank(row, i, label);
    const int64_t leader = std::max_element(slope, slope + op.classes) - slope;
    op.write_margins(row, leader);
    std::fill_n(slope, op.classes, T(0));
    slope[op.aim_of(row, leader)] += 1;
    slope[label] -= 1;
  });
}

QNORM_REGISTER(cpu, class_margins);

}  // namespace qnorm::cpu
