// Offers a Black-Scholes pricer. From Python: client.call("price", 100, 105, 0.2, 1).
#include <cmath>
#include <scaler/worker.hpp>

double compute_normal_cdf(double x) { return std::erfc(-x / std::sqrt(2.0)) / 2; }

double price_call_option(double spot, double strike, double volatility, double years) {
  if (volatility <= 0 || years <= 0) throw std::domain_error("volatility and years must be above 0");
  const double total_volatility = volatility * std::sqrt(years);
  const double d1 = std::log(spot / strike) / total_volatility + total_volatility / 2;
  return spot * compute_normal_cdf(d1) - strike * compute_normal_cdf(d1 - total_volatility);
}

int main() {
  scaler::Worker worker;
  worker.offer("price", price_call_option);
  return worker.serve();
}
